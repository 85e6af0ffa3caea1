"""The history's tables, which docs/telemetry.md describes. Any change needs a new VERSION."""

from typing import Final

APPLICATION_ID: Final = 0x4D4F4E41
VERSION: Final = 1

TABLES: Final = {
    "runs": """id INTEGER PRIMARY KEY, timestamp_us INTEGER, seen_us INTEGER, ended_us INTEGER,
        job TEXT, allocation TEXT, pid INTEGER, command TEXT, is_simulated INTEGER,
        retention_secs REAL, snapshot_interval_secs REAL, metrics_url TEXT""",
    "meshes": """id INTEGER PRIMARY KEY, timestamp_us INTEGER, class TEXT, given_name TEXT,
        full_name TEXT, shape_json TEXT, parent_mesh_id INTEGER, owner_actor_id INTEGER,
        run_id INTEGER, ended_us INTEGER""",
    "actors": """id INTEGER PRIMARY KEY, timestamp_us INTEGER, mesh_id INTEGER, rank INTEGER,
        full_name TEXT, display_name TEXT, proc_id INTEGER, is_replaced INTEGER, status TEXT,
        queued INTEGER, endpoint TEXT, endpoint_since_us INTEGER""",
    "procs": """id INTEGER PRIMARY KEY, timestamp_us INTEGER, host TEXT, pid INTEGER,
        memory_bytes INTEGER, cpu_secs REAL""",
    "actor_status_events": """id INTEGER PRIMARY KEY, timestamp_us INTEGER, actor_id INTEGER,
        new_status TEXT, reason TEXT""",
    "failures": """id INTEGER PRIMARY KEY, timestamp_us INTEGER, actor_id INTEGER, kind TEXT,
        summary TEXT, detail TEXT, last_seen_in TEXT, replaced_us INTEGER, recovered_us INTEGER""",
    "timings": """timestamp_us INTEGER, actor_id INTEGER, kind TEXT, name TEXT, count INTEGER,
        raised INTEGER, total_us INTEGER, recent_us INTEGER, PRIMARY KEY (actor_id, kind, name)""",
    "call_counts": """timestamp_us INTEGER, mesh TEXT, endpoint TEXT, count INTEGER, raised INTEGER,
        total_us INTEGER, PRIMARY KEY (timestamp_us, mesh, endpoint)""",
    "sampling": """timestamp_us INTEGER, name TEXT, skipped INTEGER,
        PRIMARY KEY (timestamp_us, name)""",
    "proc_snapshots": "timestamp_us INTEGER, proc_id INTEGER, memory_bytes INTEGER, cpu_secs REAL",
    "sent_messages": """id INTEGER, timestamp_us INTEGER, sender_actor_id INTEGER,
        actor_mesh_id INTEGER, view_json TEXT, shape_json TEXT, endpoint TEXT""",
    "messages": """id INTEGER PRIMARY KEY, timestamp_us INTEGER, from_actor_id INTEGER,
        to_actor_id INTEGER, endpoint TEXT, sent_message_id INTEGER""",
    "message_status_events": """id INTEGER PRIMARY KEY, timestamp_us INTEGER, message_id INTEGER,
        status TEXT, reason TEXT""",
    "spans": """id TEXT, timestamp_us INTEGER, name TEXT, fields_json TEXT, parent_id TEXT,
        trace_id TEXT, actor_id INTEGER, duration_us INTEGER, error TEXT""",
    "span_events": "id TEXT, timestamp_us INTEGER, event_type TEXT",
    "events": """timestamp_us INTEGER, name TEXT, level TEXT, fields_json TEXT, parent_span TEXT,
        file TEXT, line INTEGER, actor_id INTEGER""",
}
INDEXES: Final = (
    ("actors", "mesh_id"),
    ("actor_status_events", "actor_id"),
    ("failures", "actor_id"),
    ("messages", "to_actor_id"),
    ("message_status_events", "message_id"),
    ("events", "actor_id"),
)
# These only grow, in about the order of time. Retention and the size limit drop their oldest rows.
BULK: Final = (
    *("proc_snapshots", "sent_messages", "messages", "message_status_events"),
    *("spans", "span_events", "events"),
)
# A row of these adds to the one with its key: how many columns that key has, and the others.
SUMS: Final = {"call_counts": (3, ("count", "raised", "total_us")), "sampling": (2, ("skipped",))}
BUCKET_US: Final = 2_000_000
OLD_BUCKET_US: Final = 60_000_000  # what they are folded into, beyond retention

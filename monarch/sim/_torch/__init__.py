"""torch inside the simulator. Nothing here is imported before the program itself imports torch."""


def register_stand_ins() -> None:
    import torch.distributed

    from monarch.sim._torch import batch_norm, cuda_api, cuda_entries, flags

    cuda_entries.install()
    cuda_api.install()
    batch_norm.install()
    flags.install()
    if torch.distributed.is_available():
        from monarch.sim._torch import distributed

        distributed.install()

"""torch inside the simulator. Nothing here is imported before the program itself imports torch."""


def register_stand_ins() -> None:
    import torch.distributed

    from monarch.sim._torch import batch_norm, cuda_api, cuda_entries, cudart, flags, stand_ins

    with stand_ins.requiring_targets():
        cuda_entries.install()
        cuda_api.install()
        cudart.install()
        batch_norm.install()
        flags.install()
        if torch.distributed.is_available():  # torch can be built without it
            from monarch.sim._torch import distributed

            distributed.install()

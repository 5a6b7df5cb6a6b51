"""A vLLM plugin: `vllm serve MODEL --attention-backend RINGFLASH`."""

NAME = "RINGFLASH"


def register() -> None:
    """vLLM calls this in each of its processes, maybe more than once."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    member = AttentionBackendEnum.__members__.get(NAME, NAME)
    register_backend(member, "ringflash.integrations.vllm.backend.RingflashBackend")

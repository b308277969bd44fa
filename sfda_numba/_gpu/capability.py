"""What delta attention can do on a card whose tensor cores lack bfloat16, such as the T4."""

from .._cuda.jit import AMPERE, card


def delta_method(method: str) -> str:
    """The method to ask the backend for. The recurrent one needs no tensor cores."""
    if method == "chunk":
        require_bfloat16("method='chunk'", "method='auto' or 'recurrent'")
    return method if card().has_bfloat16 else "recurrent"


def require_bfloat16(feature: str, cure: str) -> None:
    if not card().has_bfloat16:
        raise NotImplementedError(
            f"{feature} needs tensor cores for bfloat16, but this GPU has compute capability "
            f"{card().capability / 10}; expected {AMPERE / 10} or later. Use {cure}"
        )

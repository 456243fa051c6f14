"""How long to wait before trying again, for ranks and for pods."""

_LONGEST_DELAY = 30.0


def delay_before_retry(fruitless_retries: int) -> float:
    """0, 1, 2, 4 and so on, in seconds."""
    return min(2.0 ** min(fruitless_retries - 1, 10), _LONGEST_DELAY) if fruitless_retries else 0.0

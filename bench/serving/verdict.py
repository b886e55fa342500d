"""How a check passes or fails."""


class Failure(Exception):
    """Something that the run is meant to show is not so."""


def show(claim: str, holds: bool, otherwise: object) -> None:
    if not holds:
        raise Failure(f"not so: {claim}. {otherwise}")
    print(f"  ok  {claim}", flush=True)

"""Numbers as reports spell them."""


def short(number: float) -> str:
    return f"{number:,.0f}" if 1e4 <= abs(number) < 1e10 else f"{number:.6g}"


def percent(fraction: float, sign: str = "") -> str:
    return f"{fraction * 100:{sign}.{3 if abs(fraction) < 10 else 7}g}%"


def step_number(step: float) -> str:
    return f"{step:.15g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"

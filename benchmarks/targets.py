"""How a benchmark tells of a target."""


def meets(name, value, limit, unit="", at_least=False):
    met = value >= limit if at_least else value <= limit
    target = f"{'>=' if at_least else '<='} {limit}{unit}"
    print(f"{'met   ' if met else 'MISSED'} {name}: {value:.2f}{unit} (target {target})")
    return met

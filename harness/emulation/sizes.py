"""Sizes as torch's own messages write them."""


def in_units(size: int) -> str:
    units = "bytes", "KiB", "MiB", "GiB", "TiB"
    power = min(max(size.bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{size / 1024**power:.{2 if power else 0}f} {units[power]}"

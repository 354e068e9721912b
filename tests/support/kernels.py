"""The outcome of check_kernel, as the text under each check that failed."""

from torchclose.testing import check_kernel


def failed_checks(*args, **kwargs):
    try:
        check_kernel(*args, **kwargs)
    except AssertionError as error:
        heading, _, rest = str(error).partition("\n")
        if not heading.startswith("The kernel failed these checks: "):
            raise
        sections = {}
        for name in reversed(heading.removesuffix(".").split(": ")[1].split(", ")):
            rest, _, sections[name] = rest.rpartition(f"\n{name}:\n")
        return sections
    return {}

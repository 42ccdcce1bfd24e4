"""`include` and `exclude`."""

import dataclasses
import difflib
import fnmatch
import re
from collections.abc import Iterable, Sequence

Pattern = str | re.Pattern[str]
Patterns = Pattern | Iterable[Pattern] | None


@dataclasses.dataclass(frozen=True)
class Selection:
    """Which layers a user asked for. A layer that is shared has several paths."""

    include: tuple[Pattern, ...] | None
    exclude: tuple[Pattern, ...]

    @classmethod
    def of(cls, include: Patterns, exclude: Patterns, paths: Sequence[str]) -> "Selection":
        """Raises if a pattern matches none of `paths`."""
        included = None if include is None else _checked("include", include, paths)
        return cls(included, () if exclude is None else _checked("exclude", exclude, paths))

    def reason_to_skip(self, paths: Sequence[str]) -> str | None:
        for pattern in self.exclude:
            if matches(pattern, paths):
                return f"excluded by {getattr(pattern, 'pattern', pattern)!r}"
        if self.include is not None and not any(matches(pattern, paths) for pattern in self.include):
            return "not included"
        return None

    def singles_out(self, path: str, others: Sequence[str]) -> bool:
        """Says whether a pattern of `include` matches this path and none of the others."""
        return any(matches(p, [path]) and not matches(p, others) for p in self.include or ())


def matches(pattern: Pattern, paths: Sequence[str]) -> bool:
    """A glob matches any run of whole components, so it names a layer, its parent, or its last names."""
    if isinstance(pattern, re.Pattern):
        return any(pattern.search(path) for path in paths)
    glob = f"*.{pattern.replace('/', '.')}.*"
    return any(fnmatch.fnmatchcase(f".{path}.", glob) for path in paths)


def _checked(name: str, patterns: Pattern | Iterable[Pattern], paths: Sequence[str]) -> tuple[Pattern, ...]:
    listed = (
        tuple(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else (patterns,)
    )
    for pattern in listed:
        if not isinstance(pattern, str | re.Pattern):
            raise TypeError(
                f"{name} takes globs such as 'layers.*.mlp' or compiled regexes, got {pattern!r}."
            )
        if not matches(pattern, paths):
            nearest = ", ".join(difflib.get_close_matches(str(pattern), paths, n=5, cutoff=0))
            hint = f"The nearest paths are {nearest}." if paths else "The model has none."
            raise ValueError(f"The {name} pattern {pattern!r} matches no layer. {hint}")
    return listed

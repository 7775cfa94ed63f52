"""A mapping from the names used in configs to their implementations."""

from collections.abc import Callable, Iterator

from pretrain.errors import UserError, suggest_closest


class Registry[T]:
    """Implementations by name. `kind`, such as "head", describes an entry in error messages."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._entries: dict[str, T] = {}

    def register(self, name: str) -> Callable[[T], T]:
        """Return a decorator that registers its argument as `name`, and raises UserError if `name` is in use."""

        def add_entry(entry: T) -> T:
            # Registering the same definition again is allowed: a notebook cell or a plugin file may run twice.
            if name in self._entries and _get_qualified_name(self._entries[name]) != _get_qualified_name(entry):
                raise UserError(f"The {self.kind} '{name}' is registered twice. Rename one of the two.")
            self._entries[name] = entry
            return entry

        return add_entry

    def __getitem__(self, name: str) -> T:
        if name not in self._entries:
            raise UserError(f"Unknown {self.kind} '{name}'. {suggest_closest(name, self._entries)}")
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._entries))


def _get_qualified_name(entry: object) -> tuple[str, str]:
    return entry.__module__, getattr(entry, "__qualname__", "")

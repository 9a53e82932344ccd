"""Replace attributes for a while."""

import contextlib

_ABSENT = object()


class Patches(contextlib.ExitStack):
    def set(self, owner: object, **values: object) -> None:
        """Set attributes of a module, a class or an object, until this stack closes."""
        for name, value in values.items():
            before = vars(owner).get(name, _ABSENT)
            setattr(owner, name, value)
            if before is _ABSENT:
                self.callback(delattr, owner, name)
            else:
                self.callback(setattr, owner, name, before)

"""Settings that a user chooses either for the whole process or for one `with` block."""

from contextvars import ContextVar

from tessera_tvm.base.errors import OptionError


class Setting:
    """A named setting. The first of its `values` is the default."""

    def __init__(self, name: str, *values: str) -> None:
        self.name, self.values, self.process_wide = name, values, values[0]
        self.scoped: ContextVar[str] = ContextVar(name, default="")

    def get(self) -> str:
        return self.scoped.get() or self.process_wide


class Choice:
    """A setting's new value. It holds for every thread, or in a `with` for that block alone."""

    def __init__(self, setting: Setting, value: str) -> None:
        if value not in setting.values:
            hint = f"use one of {', '.join(setting.values)}"
            raise OptionError(f"there is no {setting.name} {value!r}", hints=hint)
        self._setting, self._value = setting, value
        self._before: tuple[str, str] | None = setting.process_wide, setting.scoped.get()
        self._outer: list[str] = []
        if setting.scoped.get():
            setting.scoped.set(value)  # until the enclosing block ends
        else:
            setting.process_wide = value

    def __enter__(self) -> None:
        setting, outer = self._setting, self._setting.scoped.get()
        if self._before:  # undo the process-wide change that the constructor made
            (setting.process_wide, outer), self._before = self._before, None
        self._outer.append(outer)
        setting.scoped.set(self._value)

    def __exit__(self, *_: object) -> None:
        self._setting.scoped.set(self._outer.pop())

    def __repr__(self) -> str:
        return f"<{self._setting.name} {self._value}>"


NUMERICS = Setting("numerics profile", "fast", "deterministic", "strict")
POLICY = Setting("casting policy", "promote", "strict")


def policy(name: str) -> Choice:
    """Sets whether operands of mixed dtypes "promote" to a common one or are refused ("strict")."""
    return Choice(POLICY, name)


def profile(name: str) -> Choice:
    """Chooses how code that is compiled from now on, or within a `with` block, may round.

    "fast" is the default. "deterministic" gives the same bits in every run and at any number of
    threads, and "strict" also on every target.
    """
    return Choice(NUMERICS, name)

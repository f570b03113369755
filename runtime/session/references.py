"""The controller's names for what stays on the workers."""

from collections.abc import Sequence
from typing import NoReturn

from meshloom.core.errors import ExecutionError
from meshloom.runtime.session.controller import Controller
from meshloom.runtime.session.values import Form


class Handle:
    """The workers free what they hold under `number` when this is dropped."""

    def __init__(self, controller: Controller) -> None:
        self.controller = controller
        self.number = controller.new_handle()

    def __del__(self) -> None:
        self.controller.release(self.number)


class Reference:
    """One value on each worker of a session. They are freed when the reference is dropped."""

    def __init__(self, handle: Handle, forms: Sequence[Form | None]) -> None:
        self.handle = handle
        self.forms = tuple(forms)

    @property
    def shapes(self) -> list[tuple[int, ...] | None]:
        """By worker, with None where the value is no tensor."""
        return [form and form.shape for form in self.forms]

    @property
    def dtypes(self) -> list[str | None]:
        return [form and form.dtype.library_name for form in self.forms]

    def __repr__(self) -> str:
        forms = [str(form or "no tensor") for form in self.forms]
        if len(set(forms)) == 1:
            return f"<Reference: {forms[0]} on each worker>"
        return f"<Reference: {', '.join(forms)}>"

    def __reduce__(self) -> NoReturn:
        raise ExecutionError(
            "a reference cannot be copied, saved or put inside another value; pass it to "
            "`call_function` as an argument of its own"
        )

"""Element types."""

from enum import Enum


class DType(Enum):
    """An element type: its name in the IR, its name in NumPy and PyTorch, and its width."""

    BOOL = ("i1", "bool", 1)
    I8 = ("i8", "int8", 1)
    U8 = ("ui8", "uint8", 1)
    I16 = ("i16", "int16", 2)
    I32 = ("i32", "int32", 4)
    I64 = ("i64", "int64", 8)
    F16 = ("f16", "float16", 2)
    BF16 = ("bf16", "bfloat16", 2)
    F32 = ("f32", "float32", 4)
    F64 = ("f64", "float64", 8)

    def __init__(self, text: str, library_name: str, itemsize: int) -> None:
        self.text = text
        self.library_name = library_name
        self.itemsize = itemsize

    __hash__ = object.__hash__  # Enum's own is written in Python.

    def __str__(self) -> str:
        return self.text

    @staticmethod
    def named(name: str) -> "DType | None":
        """The type with this name in the IR, NumPy or PyTorch."""
        name = name.removeprefix("torch.")
        return next((dtype for dtype in DType if name in (dtype.text, dtype.library_name)), None)

    @staticmethod
    def spelled(text: str) -> "DType | None":
        """The type that a user means, in any case, and also as `fp16` or `half`."""
        name = "".join(text.split()).lower().removeprefix("torch.")
        usual = {"half": "f16", "float": "f32", "single": "f32", "double": "f64"}
        return DType.named(usual.get(name, name.replace("fp", "f")))

    @property
    def is_float(self) -> bool:
        return "float" in self.library_name

    @property
    def is_narrow(self) -> bool:
        """Whether this is a float that is stored, but not computed with."""
        return self.is_float and self.itemsize < 4

    @property
    def wide(self) -> "DType":
        """The type in which arithmetic on this one is done."""
        return DType.F32 if self.is_narrow else self

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest finite value."""
        if self is DType.BOOL:
            return 0, 1
        if self is DType.U8:
            return 0, 255
        if not self.is_float:
            half = 1 << (8 * self.itemsize - 1)
            return -half, half - 1
        fraction, exponent = {"f16": (10, 15), "bf16": (7, 127), "f32": (23, 127)}.get(
            self.text, (52, 1023)
        )
        greatest = (2 - 2.0**-fraction) * 2.0**exponent
        return -greatest, greatest

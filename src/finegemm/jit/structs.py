"""Reads plain C structs and enums from a header, so that a layout is defined once, beside the kernel."""

import ctypes
import re
from typing import Any

_SCALARS: dict[str, Any] = {
    "int": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "float": ctypes.c_float,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
    "char*": ctypes.c_uint64,
}
TensorMap = ctypes.c_uint64 * 16
TENSOR_MAP_ALIGNMENT = 64


def _without_comments(header: str) -> str:
    return re.sub(r"//.*", "", header)


def parse_structs(header: str) -> dict[str, Any]:
    """A ctypes class for each struct. A field is a scalar, an earlier struct or a TensorMap, or an array of them.

    A struct that holds tensor maps must end with one. It may be a base, or a field right after another tensor map.
    """
    structs: dict[str, Any] = {}
    for name, base, body in re.findall(r"struct (\w+)(?: : (\w+))? \{(.*?)\};", _without_comments(header), re.DOTALL):
        bases = (structs[base] if base else ctypes.Structure,)
        fields: list[tuple[str, Any]] = []
        for kind, names, length in re.findall(r"([\w*]+) ([\w, ]+)(?:\[(\d+)\])?;", body):
            if kind == "TensorMap":  # ctypes cannot over-align a field, so pad by hand
                size = ctypes.sizeof(type(name, bases, {"_fields_": fields}))
                fields.append((f"_padding_{name}{len(fields)}", ctypes.c_uint64 * (-size % TENSOR_MAP_ALIGNMENT // 8)))
            known = {**_SCALARS, **structs, "TensorMap": TensorMap}[kind]
            fields += [(field.strip(), known * int(length) if length else known) for field in names.split(",")]
        structs[name] = type(name, bases, {"_fields_": fields, "__slots__": ()})
    return structs


def parse_enum(header: str, name: str) -> list[str]:
    """The names of an enum that counts from 0."""
    (body,) = re.findall(rf"enum {name} \{{(.*?)\}};", _without_comments(header), re.DOTALL)
    return re.findall(r"\w+", body)

"""Reads plain C structs and enums from a header, so that a layout is defined once, beside the kernel."""

import ctypes
import re
from typing import Any

_SCALARS: dict[str, Any] = {
    "int": ctypes.c_int32,
    "u32": ctypes.c_uint32,
    "i64": ctypes.c_int64,
    "u64": ctypes.c_uint64,
    "char*": ctypes.c_uint64,
}
TensorMap = ctypes.c_uint64 * 16
TENSOR_MAP_ALIGNMENT = 64


def _without_comments(header: str) -> str:
    return re.sub(r"//.*", "", header)


def parse_structs(header: str) -> dict[str, Any]:
    """A ctypes class for each struct. A field is a scalar, an earlier struct or a TensorMap.

    A struct that holds tensor maps may be a field only right after another tensor map.
    """
    structs: dict[str, Any] = {}
    for name, body in re.findall(r"struct (\w+) \{(.*?)\};", _without_comments(header), re.DOTALL):
        fields: list[tuple[str, Any]] = []
        for kind, names in re.findall(r"([\w*]+) ([\w, ]+);", body):
            if kind == "TensorMap":  # ctypes cannot over-align a field, so pad by hand
                size = ctypes.sizeof(type(name, (ctypes.Structure,), {"_fields_": fields}))
                fields.append((f"_padding{len(fields)}", ctypes.c_char * (-size % TENSOR_MAP_ALIGNMENT)))
            known = {**_SCALARS, **structs, "TensorMap": TensorMap}
            fields += [(field.strip(), known[kind]) for field in names.split(",")]
        structs[name] = type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
    return structs


def parse_enum(header: str, name: str) -> list[str]:
    """The names of an enum that counts from 0."""
    (body,) = re.findall(rf"enum {name} \{{(.*?)\}};", _without_comments(header), re.DOTALL)
    return re.findall(r"\w+", body)

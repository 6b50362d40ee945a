"""Loads one copy of cuDNN or NVRTC and answers one request: JSON on stdin, JSON on stdout.

A process can hold only one version of either, so this file runs as a script, once for each.
It uses the standard library alone, and starts in a few hundredths of a second.
"""

from __future__ import annotations

import base64
import ctypes
import json
import sys
from typing import Any


def identify(kind: str, library: ctypes.CDLL) -> dict[str, Any]:
    if kind == "nvrtc":
        major, minor = ctypes.c_int(), ctypes.c_int()
        library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        return {"version": f"{major.value}.{minor.value}", "cuda": major.value}
    number = library.cudnnGetVersion()
    per_major = 10000 if number >= 90000 else 1000  # cuDNN 9 made room for minors past 9
    version = f"{number // per_major}.{number % per_major // 100}.{number % 100}"
    return {"version": version, "cuda": library.cudnnGetCudartVersion() // 1000}


def strings(texts: list[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))


def output(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> bytes:
    """One product of a compile; empty if this NVRTC has none, as before 11.1 for a cubin."""
    size = ctypes.c_size_t()
    get_size = getattr(nvrtc, f"nvrtcGet{what}Size", None)
    if get_size is None or get_size(program, ctypes.byref(size)) or not size.value:
        return b""
    data = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, data)
    return data.raw


def compile_job(nvrtc: ctypes.CDLL, job: dict[str, Any]) -> dict[str, Any]:
    program, headers = ctypes.c_void_p(), job["headers"]
    names, texts = strings(list(headers)), strings(list(headers.values()))
    source = job["source"].encode()
    status = nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernel.cu", len(headers), texts, names)
    status = status or nvrtc.nvrtcCompileProgram(program, len(job["options"]), strings(job["options"]))
    log = output(nvrtc, program, "ProgramLog").rstrip(b"\0").decode(errors="replace").strip()
    if status:
        nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
        return {"error": log or nvrtc.nvrtcGetErrorString(status).decode(), "ptx": "", "cubin": ""}
    ptx = output(nvrtc, program, "PTX").rstrip(b"\0").decode()
    return {"error": None, "ptx": ptx, "cubin": base64.b64encode(output(nvrtc, program, "CUBIN")).decode()}


def main() -> None:
    request = json.load(sys.stdin)
    library = ctypes.CDLL(request["path"])
    answer = identify(request["kind"], library)
    answer["compiled"] = [compile_job(library, job) for job in request["jobs"]]
    print("\n" + json.dumps(answer))


if __name__ == "__main__":
    main()

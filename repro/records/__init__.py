"""Calls, cases and results, and their JSON. Nothing here needs torch to import."""

# ruff: noqa: F401 (these imports are the package's interface)
from repro.records.arguments import FLOATS, HALF, ITEMSIZE, Args, Argument, TensorSpec
from repro.records.builders import conv_call, matmul_call, permute_call
from repro.records.calls import Call
from repro.records.case import Case, PencilSetup, Setup
from repro.records.codec import RecordError
from repro.records.cut import Cut
from repro.records.files import dumps, from_document, load, save, to_document, write_atomically
from repro.records.flags import Flags
from repro.records.result import Measurement, Result, Status, Trial, Verdict
from repro.records.sketch import Sketch

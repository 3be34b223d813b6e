"""Runs a script that loads libraries built with AddressSanitizer."""

import subprocess

# Checks are calls instead of inline code, which would multiply the size of the unrolled loops.
COMPILER_FLAGS = ["-fsanitize=address", "--param=asan-instrumentation-with-call-threshold=0"]
# Without allocation stack traces, which slow down every malloc and affect only the text of a report.
OPTIONS = "detect_leaks=0:malloc_context_size=0"


def run_with_sanitizer(script):
    """Returns the numbers that `script` prints. Fails if a kernel falls back, since it would then be unchecked."""
    from support import run_python  # Imported here, as the instrumented process needs only COMPILER_FLAGS.

    names = ("libasan.so", "libstdc++.so")
    libraries = [subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip() for name in names]
    process = run_python(script, LD_PRELOAD=" ".join(libraries), ASAN_OPTIONS=OPTIONS, CXX="g++")
    assert "Using the slower" not in process.stderr, process.stderr
    return list(map(float, process.stdout.split()))

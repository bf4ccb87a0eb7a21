"""Real compiled libraries, tools and wheels that stand in for a vendor's."""

import subprocess
from importlib.metadata import PathDistribution


def library(path, source="int answer(void) { return 42; }", soname=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{soname or path.name}", "-xc", "-", "-o", str(path)]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def cudnn(path, version, cuda=None):
    source = f"unsigned long cudnnGetVersion(void) {{ return {version}; }}"
    if cuda:
        source += f"unsigned long cudnnGetCudartVersion(void) {{ return {cuda}; }}"
    return library(path, source)


def truncated_cudnn(path):
    """Cut inside its data, as an interrupted copy would be."""
    source = "char table[1 << 20] = {1}; unsigned long cudnnGetVersion(void) { return 8100 + table[999999]; }"
    library(path, source)
    path.write_bytes(path.read_bytes()[:100_000])
    return path


def for_another_machine(path):
    """A real library whose header says that it is for s390, which no test machine is."""
    data = bytearray(library(path).read_bytes())
    data[18:20] = (22).to_bytes(2, "little")
    path.write_bytes(data)
    return path


def tool(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def wheel(site, name, version, files=(), requires=()):
    """The record that pip leaves of an installed wheel."""
    folder = site / f"{name.replace('-', '_')}-{version}.dist-info"
    folder.mkdir(parents=True)
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {entry}" for entry in requires)]
    (folder / "METADATA").write_text("\n".join(lines))
    (folder / "RECORD").write_text("".join(f"{file.relative_to(site)},,\n" for file in files))
    return PathDistribution(folder)


def problems(findings):
    """The warnings and errors, each as one line. Every one must be complete."""
    found = [finding for finding in findings if finding.level != "info"]
    assert all(finding.found and finding.where and finding.expected and finding.fix for finding in found)
    return [f"{f.level}: {f.found} | {f.where} | {f.expected} | {f.fix}" for f in found]

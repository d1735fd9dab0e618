"""The code of docs/c-api.md, compiled and run as it stands."""

import os
import re
import subprocess

import numpy as np
from checkpoints import Nvfp4, modelopt, write_single
from harness import BUILD, ctl, shipped, tool
from ml_dtypes import float8_e4m3fn


def test_the_pages_calls_steps_and_doorbell_run(daemon, tmp_path):
    folders = [shipped(f"../{part}/include") for part in ("client", "proto")]
    page = shipped("../docs/c-api.md").read_text().split("## Errors")[0]
    code = "".join(re.findall(r"```c\n(.*?)```", page, re.S))
    heading = "#include <decoded/decoded.h>\n#include <stdio.h>\n"
    (tmp_path / "page.c").write_text(f"{heading}int main(void) {{\n{code}}}\n")
    cache = (BUILD / "CMakeCache.txt").read_text()
    flags = [f"-fsanitize={each}" for each in re.findall(r"DECODED_SANITIZE:\w+=(.+)", cache)]
    flags += [f"-I{folder}" for folder in folders] + ["-std=c11", "-Wall", "-Werror"]
    link = [f"-L{BUILD}/lib", f"-Wl,-rpath,{BUILD}/lib", "-ldecoded"]
    subprocess.run([tool("cc"), *flags, "page.c", *link], cwd=tmp_path, check=True)

    ones = np.full((4096, 7168 // 2), 0x22, "u1"), np.ones((4096, 7168 // 16), float8_e4m3fn)
    halves = modelopt("model.layers.0.mlp.up_proj", Nvfp4(*ones, np.float32(0.5)))
    ctl(daemon, "load", write_single(tmp_path, halves))
    env = {**os.environ, "DECODED_URL": daemon.url}
    said = subprocess.check_output([tmp_path / "a.out"], env=env, text=True, timeout=120)
    assert said.split() == ["0.5", "0.5", "1", "1.5", "0.5", "1"]

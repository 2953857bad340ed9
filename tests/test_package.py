import importlib.util
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from support import output_of, start_python

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("hatchling"), reason="needs hatchling")
def test_a_wheel_works_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    assert (tmp_path / "site" / "finegemm" / "py.typed").exists()
    assert (tmp_path / "site" / "finegemm" / "compat" / "shim" / "deep_gemm.py").exists()
    assert not list((tmp_path / "site").glob("deep_gemm*"))
    packed, written = ({x.relative_to(top) for x in top.rglob("*.cu*")} for top in (tmp_path / "site", ROOT / "src"))
    assert packed == written != set()
    code = """
        import finegemm.cli
        print(finegemm.__file__)
        for arguments in (["doctor"], ["compile", "--match", "gemm_fp8_64x8_swapped"]):
            assert not finegemm.cli.app(arguments, standalone_mode=False)
    """
    output = output_of(start_python(code, cwd=tmp_path / "site", FINEGEMM_CACHE_DIR=tmp_path / "cache"))
    assert output.startswith(str(tmp_path / "site"))
    assert "self-check passed" in output
    assert " kernels are in " in output


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{name}.md" for name in ("interface", "formats", "moe", "layers", "deepgemm", "emulation", "linalg")),
    ],
)
def test_the_documented_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    names = {}
    for example in examples:
        exec(example, names)
    assert names["y"].isfinite().all()

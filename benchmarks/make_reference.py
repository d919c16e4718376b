"""Creates .venv-reference, which has transformers 4.55.4 and imports torch from this environment."""

import os
import subprocess
import venv
from pathlib import Path

import torch

VENV_DIRECTORY = Path(__file__).parents[1] / ".venv-reference"

if __name__ == "__main__":
    venv.create(VENV_DIRECTORY, with_pip=True, clear=True, symlinks=os.name != "nt")
    python = VENV_DIRECTORY / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    # An old `kernels` shadows the one installed for transformers 5, which needs a newer Hub client.
    subprocess.run([python, "-m", "pip", "install", "--quiet", "transformers==4.55.4"], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-deps", "kernels<0.10"], check=True)
    query = [python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
    site_packages = Path(subprocess.run(query, check=True, capture_output=True, text=True).stdout.strip())
    (site_packages / "torch.pth").write_text(f"{Path(torch.__file__).parents[1]}\n", encoding="utf-8")
    print(f"Created {python}")

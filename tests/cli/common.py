"""Running the script in a new process, and judging the demo's images."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parents[2]
SCRIPT = ROOT / "scripts" / "text_to_image_sd_enterprise.py"


def python(*arguments):
    """The package need not be installed, and nothing is downloaded."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    env = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    env.pop("TRITON_INTERPRET", None)
    done = subprocess.run([sys.executable, *map(str, arguments)], env=env, capture_output=True, encoding="utf-8")
    assert done.returncode == 0, done.stderr
    return done


def pixels(path):
    with Image.open(path) as image:
        return np.asarray(image).astype(int)


def assert_red_shape_on_snow(image):
    red, green, blue = np.moveaxis(image, 2, 0)
    shape = (red > 120) & (green < 70) & (blue < 70)
    assert 0.04 < shape.mean() < 0.3
    ground = np.percentile(image[-32:], 75, axis=(0, 1))
    sky = np.median(image[:8], axis=(0, 1))
    assert ground.min() > 200
    assert np.ptp(ground) < 25
    assert 120 < sky[0] < sky[1] < sky[2] < 210

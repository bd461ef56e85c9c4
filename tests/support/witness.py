"""A module that a worker imports after its application, to note which copy of the package it runs."""

import json
import os
from pathlib import Path

import dramatiq_fence

from .app import CONFIG
from .notes import Notes

Notes(json.loads(os.environ[CONFIG])["folder"]).add(
    "code", folder=str(Path(dramatiq_fence.__file__).resolve().parents[1])
)

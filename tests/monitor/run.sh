#!/usr/bin/env bash
# Runs a module of Python tests in the peer environment, from Bazel's runfiles.
PYTHONPATH=$PWD exec "$LOCKSTEP_PEER_ENV/bin/python" -B -s -m unittest -v "$@"

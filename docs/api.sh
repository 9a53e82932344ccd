#!/bin/sh
# Build the API reference from the docstrings, with pdoc. Usage: docs/api.sh FOLDER
exec pdoc --docformat markdown --output-directory "$1" \
    numba_phi numba_phi.distributed numba_phi.nn numba_phi.optim numba_phi.testing

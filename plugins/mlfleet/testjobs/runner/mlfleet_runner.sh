#!/bin/sh
# Starts the runner, which lies beside this file, with a Python that is new enough for it.
for python in python3 python; do
  if "$python" -ISc 'import sys; sys.exit(sys.version_info < (3, 6))' 2>/dev/null; then
    exec "$python" "${0%.sh}.py" "$@"
  fi
done
echo "mlfleet: a test's script needs Python 3.6 or later beside it, and there is no such python3 or python on PATH" >&2
exit 127

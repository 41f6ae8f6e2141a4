"""``python -m mlfleet``."""

from mlfleet.cli import main

raise SystemExit(main())

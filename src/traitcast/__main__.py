"""``python -m traitcast``."""

from traitcast.cli import main

raise SystemExit(main())

import sys

from lightning_dpx.cli import main

sys.exit(main())

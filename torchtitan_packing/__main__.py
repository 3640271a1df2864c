import sys

from torchtitan_packing.cli.main import main

sys.exit(main())

import sys

from graft_tool.cli import main

sys.exit(main())

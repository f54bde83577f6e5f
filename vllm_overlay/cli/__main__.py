import sys

from vllm_overlay.cli.main import main

sys.exit(main())

import sys

from vllm_overlay.self_check.cli import main

sys.exit(main())

"""RecoverSSM asks for prefix hits inside a block. Its prefills save a state there in passing."""

from vllm_overlay.recoverssm.config import is_on

policy = is_on

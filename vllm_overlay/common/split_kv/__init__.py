"""Split-KV decode attention: the schedule, a batch's plan, the merge and their reference."""

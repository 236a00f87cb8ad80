"""One Accelerate loop; each stage is an objective for it."""

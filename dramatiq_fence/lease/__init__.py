"""A worker's hold on its jobs: renewing it, stopping runs when it lapses, and rescuing dead workers' jobs."""

"""Starting and stopping trainers, replays and job queues."""

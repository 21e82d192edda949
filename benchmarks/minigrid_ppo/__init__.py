"""Multi-task PPO on MiniGrid: environments, networks and the learner."""

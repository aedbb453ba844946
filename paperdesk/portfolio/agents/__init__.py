"""DQN, PPO, A2C and DDPG agents. A slot agent sizes one instrument; a book agent sets all weights."""

"""PaliGemma, and the conventions of the two stacks that train pi0, pi0.5 and pi0-FAST on it."""

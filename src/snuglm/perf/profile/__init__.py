"""Where one step spends its time and memory."""

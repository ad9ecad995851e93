"""Chat: prompts from messages, and reasoning and tool calls from replies."""

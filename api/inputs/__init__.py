"""Turns prompts, chats and sampling settings into requests that the scheduler can trust."""

"""OpenAI's Responses API, as a translation onto the chat path.

The objects are plain JSON, and the tests check them against the SDK's types. Reading a request with those types would
report one bad item as a failure of each of some forty kinds of item.
"""

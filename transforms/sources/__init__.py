"""Where models come from: files recognised by their content, and builders."""

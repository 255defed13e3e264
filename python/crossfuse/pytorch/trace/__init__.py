"""From the graph of Python calls that Dynamo captures to the ATen graphs of AOTAutograd."""

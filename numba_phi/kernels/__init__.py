"""One module for each operator: its shape rule, kernel body, public function and gradient."""

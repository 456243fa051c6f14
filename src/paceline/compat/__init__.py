"""Makes `import determined` mean paceline. `paceline run` and `paceline exec` switch it on."""

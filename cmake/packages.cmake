# The folder of an installed Python package, found without importing it.
function(python_package_dir package result)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "The build needs the Python package ${package}: see build.requires in pyproject.toml.")
  endif()
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

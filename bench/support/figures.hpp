// Taking figures, and printing them beside their goals.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace weft::bench {

/// Prints a row of the table, and remembers whether it has missed its goal.
void report(const std::string& what, double figure, const char* unit, double at_most);
void report_at_least(const std::string& what, double figure, const char* unit, double at_least);
void report(const std::string& what, double figure, const char* unit);
/// For a program that prints its own table.
void note_missed_goal();

/// Runs `part` in a new process that has a `child`, and says whether it ended with all its goals met.
bool run_in_new_processes(const char* program, const std::function<void()>& part);

double percentile(std::vector<double> figures, std::size_t rank);
double median(std::vector<double> figures);
double seconds_of(const std::function<void()>& work);
/// Throws unless `is_right`.
void verify(bool is_right, const char* what);

}  // namespace weft::bench

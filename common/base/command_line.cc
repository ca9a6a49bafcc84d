#include "common/base/command_line.h"

#include <iostream>
#include <utility>

#include "CLI/CLI.hpp"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/base/log.h"
#include "common/base/version.h"

namespace lockstep {
namespace {

constexpr int kFailure = 1;
constexpr int kBadUsage = 2;

}  // namespace

CommandLine::Command& CommandLine::Command::Flag(const std::string& name, bool& value,
                                                 const std::string& help) {
  app_.add_flag(name, value, help);
  return *this;
}

CommandLine::Command& CommandLine::Command::Option(const std::string& name, std::string& value,
                                                   const std::string& placeholder,
                                                   const std::string& help) {
  app_.add_option(name, value, help)->type_name(placeholder)->capture_default_str();
  return *this;
}

CommandLine::Command& CommandLine::Command::Option(const std::string& name, int& value, int min,
                                                   int max, const std::string& help) {
  CLI::Option* option = app_.add_option(name, value, help)->type_name("N");
  option->check(CLI::Range(min, max).description(""));
  if (value >= min && value <= max) option->capture_default_str();
  return *this;
}

CommandLine::Command& CommandLine::Command::Option(const std::string& name, double& value,
                                                   double min, double max,
                                                   const std::string& help) {
  CLI::Option* option = app_.add_option(name, value, help)->type_name("X");
  // CLI::Range lets NaN pass.
  option->check([min, max](const std::string& text) {
    double number = 0;
    const bool valid = absl::SimpleAtod(text, &number) && number >= min && number <= max;
    return valid ? "" : absl::StrCat("'", text, "' is not a number from ", min, " to ", max);
  });
  if (value >= min && value <= max) option->capture_default_str();
  return *this;
}

CommandLine::Command& CommandLine::Command::Option(const std::string& name,
                                                   std::vector<std::string>& values,
                                                   const std::string& placeholder,
                                                   const std::string& help) {
  app_.add_option(name, values, help)->type_name(placeholder)->allow_extra_args(name[0] != '-');
  return *this;
}

CommandLine::Command& CommandLine::Command::Required() {
  app_.get_options().back()->required()->default_str("");
  return *this;
}

CommandLine::Command& CommandLine::Command::FromEnvironment(const std::string& variable) {
  app_.get_options().back()->envname(variable);
  return *this;
}

void CommandLine::Command::Action(std::function<absl::Status()> action) {
  // A subcommand's callback comes before the root's.
  app_.callback([&line = line_, action = std::move(action)] {
    if (!line.chosen_) line.chosen_ = action;
  });
}

CommandLine::CommandLine(const std::string& program, const std::string& summary,
                         const std::string& examples)
    : app_(std::make_unique<CLI::App>(summary, program)) {
  app_->footer(examples);
  app_->set_version_flag("--version", program + " " + std::string(kVersion), "Print the version");
  app_->get_formatter()->enable_footer_formatting(false);
}

CommandLine::~CommandLine() = default;

CommandLine::Command CommandLine::root() { return {*this, *app_}; }

CommandLine::Command CommandLine::Add(const std::string& name, const std::string& summary,
                                      const std::string& examples) {
  app_->require_subcommand(0, 1);
  return {*this, *app_->add_subcommand(name, summary)->footer(examples)};
}

int CommandLine::Run(int argc, char** argv) {
  try {
    app_->parse(argc, argv);
  } catch (const CLI::Success& help) {
    return app_->exit(help);
  } catch (const CLI::ParseError& error) {
    std::cerr << app_->get_name() << ": " << Printable(error.what())
              << "\nAdd --help to see the usage.\n";
    return kBadUsage;
  }
  if (!chosen_) {
    std::cerr << app_->help();
    return kBadUsage;
  }
  const absl::Status status = chosen_();
  if (status.ok()) return 0;
  std::cout.flush();
  std::cerr << app_->get_name() + ": " + Printable(status.message()) + "\n";
  return absl::IsInvalidArgument(status) ? kBadUsage : kFailure;
}

}  // namespace lockstep

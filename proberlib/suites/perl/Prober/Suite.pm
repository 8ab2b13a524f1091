# The functions that a .t file calls. `run_tests` starts no nginx: it writes each block out as a line of JSON.
package Prober::Suite;

use strict;
use warnings;

use Prober::Block;
use Prober::Companion;
use Prober::Output;

my $SECONDS_PER_BLOCK = 10;
my $WNOHANG = 1;
my @SERVER_SECTIONS = qw(
    config http_config main_config post_main_config server_name user_files post_setup_server_root
    stream_config stream_server_config stream_server_config2 stream_server_config3
);

my $path = $0;
my @blocks = Prober::Block::read_all($path);
my (@preprocessors, @variables_for_nginx, %default_filters, @blocks_of_server);
my $accompanied_line = delete $ENV{STAND_IN_BLOCK};
our ($NginxBinary, $NginxVersion) = ($ENV{TEST_NGINX_BINARY}, delete $ENV{STAND_IN_NGINX_VERSION});
my %first_environment = %ENV;

our ($ServRoot, $HtmlDir) = ($ENV{TEST_NGINX_SERVER_ROOT}, "$ENV{TEST_NGINX_SERVER_ROOT}/html");
our ($ServerPort, $ServerPortForClient) = ($ENV{TEST_NGINX_SERVER_PORT}) x 2;
our ($ServerName, $ServerAddr, $ConfigPreamble) = ('localhost', '127.0.0.1', '');
our ($Workers, $WorkerConnections, $RepeatEach, $Timeout, $LogLevel) = (1, 64, 1, 3, 'debug');
our ($NoRootLocation, $MasterProcessEnabled, $FilterHttpConfig, $UsesLwp, $NoShuffle);
our ($LogDir, $ConfDir) = ("$ServRoot/logs", "$ServRoot/conf");
our ($ErrLogFile, $PidFile, $ConfFile) = ("$LogDir/error.log", "$LogDir/nginx.pid", "$ConfDir/nginx.conf");
our $RunTestHelper = \&Prober::Companion::await_requests;

# Each returns its variable, after setting it if it is given a value.
my %SETTINGS = (
    server_name       => \$ServerName,
    server_addr       => \$ServerAddr,
    config_preamble   => \$ConfigPreamble,
    workers           => \$Workers,
    worker_connections => \$WorkerConnections,
    repeat_each       => \$RepeatEach,
    timeout           => \$Timeout,
    log_level         => \$LogLevel,
    master_process_enabled => \$MasterProcessEnabled,
);
# These steer the real runner or make assertions.
my @IGNORED = qw(
    master_on master_off no_long_string no_diff use_hup no_nginx_manager check_accum_error_log
    done_testing diag note explain pass fail ok is isnt like unlike is_deeply cmp_ok is_str is_string
    add_cleanup_handler add_test_cleanup_handler add_response_body_check
);

our @EXPORT = (
    keys %SETTINGS, @IGNORED,
    qw(plan blocks filters run_tests bail_out BAIL_OUT add_block_preprocessor env_to_nginx no_root_location no_shuffle),
    qw(server_root html_dir server_port server_port_for_client set_http_config_filter),
    qw($ServRoot $HtmlDir $ServerPort $ServerPortForClient $ServerName $ServerAddr $FilterHttpConfig),
    qw($LogDir $ConfDir $ErrLogFile $PidFile $ConfFile $RunTestHelper $NginxBinary $NginxVersion $RepeatEach),
);

{
    no strict 'refs';
    for my $name (keys %SETTINGS) {
        *$name = sub { ${ $SETTINGS{$name} } = shift if @_; ${ $SETTINGS{$name} } };
    }
    *$_ = sub { 1 } for @IGNORED;
}

sub server_root ()         { $ServRoot }
sub html_dir ()            { $HtmlDir }
sub server_port            { $ServerPort = $ENV{TEST_NGINX_SERVER_PORT} = shift // $ENV{TEST_NGINX_SERVER_PORT} }
sub server_port_for_client { server_port() }
sub no_root_location       { $NoRootLocation = 1 }
sub no_shuffle             { $NoShuffle = 1 }
sub env_to_nginx           { push @variables_for_nginx, @_ }
sub set_http_config_filter { $FilterHttpConfig = shift }
sub bail_out               { die "it bailed out: @_\n" }
sub BAIL_OUT               { bail_out(@_) }

# A file's own preprocessor runs before that of the module which it uses.
sub add_block_preprocessor (&) { unshift @preprocessors, @_ }

sub filters {
    my %added = ref $_[0] ? %{ $_[0] } : ('' => [@_]);
    push @{ $default_filters{$_} }, ref $added{$_} ? @{ $added{$_} } : $added{$_} for keys %added;
}

sub plan {
    my ($at) = grep { ($_[$_] // '') eq 'skip_all' } 0 .. $#_ or return;
    Prober::Output::emit({ skip_all => $_[ $at + 1 ] // '' });
    exit 0;
}

sub blocks {
    my @chosen = grep { !left_out($_) && (!@_ || $_->is_marked($_[0])) } @blocks;
    return scalar @chosen unless wantarray;
    $_->run_filters(\%default_filters) for @chosen;
    return @chosen;
}

my ($only) = grep { $_->is_marked('ONLY') } @blocks;
my ($last) = grep { $_->is_marked('LAST') } @blocks;

sub left_out {
    my ($block) = @_;
    return $block == $only ? '' : "the block at line $only->{line} is marked ONLY" if $only;
    return "the block at line $last->{line} is marked LAST" if $last && $block->{line} > $last->{line};
    return $block->is_marked('SKIP') ? 'it is marked SKIP' : '';
}

sub run_tests {
    for my $block (@blocks) {
        my $record = eval {
            local $SIG{ALRM} = sub { die "it ran for more than $SECONDS_PER_BLOCK s\n" };
            alarm $SECONDS_PER_BLOCK;
            prepare($block);
        } || { error => "$@" };
        alarm 0;
        if (!$accompanied_line) {
            Prober::Output::emit({ line => $block->{line}, %$record });
        } elsif ($block->{line} == $accompanied_line) {
            die $record->{error} if $record->{error};
            Prober::Companion::accompany($block, $RunTestHelper);
        }
    }
}

sub prepare {
    my ($block) = @_;
    return { skip => left_out($block) } if left_out($block);
    $block->run_filters(\%default_filters);
    for my $preprocessor (@preprocessors) {
        $preprocessor->($block);
    }
    $block->set_value(request => Prober::Block::evaluate(scalar $block->request_eval)) if $block->request_eval;
    $block->set_value(http_config => $FilterHttpConfig->($block->http_config // '')) if $FilterHttpConfig;
    if (my ($condition) = ($block->skip_eval // '') =~ /^\s*\d+\s*:\s*(.*\S)/s) {
        return { skip => "skip_eval holds: $condition" } if (evaluate_in_util($condition))[-1];
    }
    my @earlier = join_server($block);

    my @changed = grep { ($ENV{$_} // "\0") ne ($first_environment{$_} // "\0") } keys %ENV, keys %first_environment;
    return {
        sections    => $block->sections,
        errors      => $block->{errors},
        earlier     => [map { $_->{line} } @earlier],
        environment => { map { $_ => $ENV{$_} } @changed },
        settings    => {
            (map { $_ => ${ $SETTINGS{$_} } } keys %SETTINGS),
            no_root_location => $NoRootLocation,
            env_to_nginx     => \@variables_for_nginx,
            no_shuffle       => $NoShuffle || $ENV{TEST_NGINX_NO_SHUFFLE} || undef,
            uses_lwp         => $UsesLwp,
            has_own_helper   => $RunTestHelper != \&Prober::Companion::await_requests,
            has_children     => waitpid(-1, $WNOHANG) == 0,
        },
    };
}

sub evaluate_in_util { Prober::Block::evaluate("package Test::Nginx::Util; $_[0]") }

# A block with no conf of its own goes to the server of the block before it. Returns those that this server has had.
sub join_server {
    my ($block) = @_;
    my $has_conf = grep { defined $block->$_ || $block->{errors}{$_} } qw(config stream_config stream_server_config);
    @blocks_of_server = () if $has_conf;
    my @earlier = @blocks_of_server;
    $block->take_from($earlier[0], @SERVER_SECTIONS) if @earlier;
    push @blocks_of_server, $block if $has_conf || @earlier;
    return @earlier;
}

1;
